"""Error in units in the last place."""

import torch

from opvary.verdict.figures import SMALLEST_NORMAL, differs


def ulp_errors(got: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of float64 tensors: inf where a NaN or inf is misplaced, and NaN where there is no answer."""
    rounded = exact.to(dtype).double()
    ulp = exact.abs().clamp_min(SMALLEST_NORMAL).log2().floor().exp2() * torch.finfo(dtype).eps
    errors = ((got - exact).abs() / ulp).masked_fill((exact.abs() < SMALLEST_NORMAL) & (got == 0), 0)
    misplaced = torch.where(differs(got, rounded), torch.inf, 0.0).double()
    errors = torch.where(got.isfinite() & rounded.isfinite(), errors, misplaced)
    return errors.masked_fill(rounded.isnan(), torch.nan)
