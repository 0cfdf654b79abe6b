"""The ops. Each family's file holds its schemas, plain-torch references, fakes and typed wrappers."""
