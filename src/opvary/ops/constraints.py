"""What torch's meta functions do not say about an op's sizes: those that follow, and those left unchecked."""

from dataclasses import replace

from opvary.ops.record import MISFITS
from opvary.ops.table import record_of
from opvary.variation import Variation


def repaired(old: Variation, new: Variation) -> Variation:
    """`new`, which is `old` resized, with the arguments that follow from its sizes."""
    follows = record_of(new.op).follows
    try:
        return replace(new, args=new.args | follows(old.args, new.args)) if follows else new
    except MISFITS:
        return new


def is_consistent(variation: Variation) -> bool:
    """False for a call that the meta device would take, and on which the CPU may read out of bounds."""
    record, args = record_of(variation.op), variation.args
    try:
        sizes = ({args[name].shape[dim] for name, dim in group if args.get(name)} for group in record.tied)
        return all(len(it) <= 1 for it in sizes) and (record.fits is None or record.fits(args))
    except MISFITS:
        return False
