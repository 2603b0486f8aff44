"""The `Dataset`, its folds and its near duplicates."""

from shiftzoo.data.dataset import Dataset
from shiftzoo.data.folds import Fold, Validation
from shiftzoo.data.inputs import Inputs, RowIds, RowMap, split_into_chunks
