"""What is learned. A task turns files into batches, and a batch into a sum of losses and a weight."""

from jaxformer.tasks.base import Task
from jaxformer.tasks.classification import Classification
from jaxformer.tasks.distillation import Distillation
from jaxformer.tasks.grpo import GRPO
from jaxformer.tasks.language import LanguageModeling
from jaxformer.tasks.masked import MaskedLanguageModeling
from jaxformer.tasks.preference import Preference
from jaxformer.tasks.regression import Regression
from jaxformer.tasks.tagging import TokenClassification
from jaxformer.tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModeling,
    "translation": Translation,
    "masked_lm": MaskedLanguageModeling,
    "classification": Classification,
    "regression": Regression,
    "token_classification": TokenClassification,
    "preference": Preference,
    "distillation": Distillation,
}


__all__ = [
    "GRPO",
    "TASKS",
    "Classification",
    "Distillation",
    "LanguageModeling",
    "MaskedLanguageModeling",
    "Preference",
    "Regression",
    "Task",
    "TokenClassification",
    "Translation",
]
