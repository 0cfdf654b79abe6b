"""Linear, and the mixins and modules that fuse it with its neighbours."""
