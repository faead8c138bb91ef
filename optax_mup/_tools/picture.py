"""A figure that a notebook shows. Matplotlib is optional, so this is imported on demand."""

import io

from matplotlib.figure import Figure


class Picture(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()
