"""Checks for any op folder. Importing this imports neither torch nor hypothesis: pytest loads it in every project."""

from opkit.testing.mutation import mutate
from opkit.testing.mutation_results import MutationReport
from opkit.testing.results import OpReport, Report, Result
from opkit.testing.run import check

__all__ = ["MutationReport", "OpReport", "Report", "Result", "check", "mutate"]
