"""Fusions of an unmodified model's modules. Each proves a module's form from a trace of its forward, or leaves it."""

from .base import Fusion
from .decoder_layer import DecoderLayer
from .feed_forward import FeedForward
from .norm import Norm
from .shared_input import SharedInput

# In order of priority. A module keeps all that it matches. Of those that claim layers, a call takes the first that it
# can prove; the others run inside it.
FUSIONS: list[Fusion] = [Norm(), FeedForward(), SharedInput(), DecoderLayer()]
