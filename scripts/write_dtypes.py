"""Write the C++ enums of the dtypes from their table."""

from opkit.build import INCLUDE_DIR
from opkit.core.declare.dtypes import header

HEADER = INCLUDE_DIR / "opkit" / "dtypes.cuh"

if __name__ == "__main__":
    HEADER.write_text(header())
