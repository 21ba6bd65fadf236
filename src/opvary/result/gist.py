"""Being replaced by failures.py."""

from opvary.result.failures import advice, is_all_zero
from opvary.result.failures import summarize_result as gist
from opvary.result.failures import summarize_results as gist_of

__all__ = ["advice", "gist", "gist_of", "is_all_zero"]
