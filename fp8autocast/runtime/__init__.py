"""How a layer's call finds its scales when it is recomputed, compiled or replayed, as well as when it simply runs."""
