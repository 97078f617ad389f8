"""Low-level operations with code of their own, where that is quicker than the library's."""
