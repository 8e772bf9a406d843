"""The steps that choose a Codelet's tiles and their order, and which layers overlap."""
