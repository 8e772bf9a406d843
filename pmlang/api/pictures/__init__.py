"""Pictures of graphs, and pages that report on simulations."""

from pmlang.api.pictures.drawing import Drawing, draw, notebook_picture
from pmlang.api.pictures.report import report_page

__all__ = ["Drawing", "draw", "notebook_picture", "report_page"]
