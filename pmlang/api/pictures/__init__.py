"""Pictures of graphs. The pages in `report` are imported apart, since they load the accelerators."""

from pmlang.api.pictures.drawing import Drawing, draw, notebook_picture

__all__ = ["Drawing", "draw", "notebook_picture"]
