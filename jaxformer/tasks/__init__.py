"""What is learned. A task turns files into batches, and a batch into a sum of losses and a weight."""

from jaxformer.config import Config
from jaxformer.data.chats import holds_instructions
from jaxformer.tasks.base import Task
from jaxformer.tasks.classification import Classification
from jaxformer.tasks.instructions import InstructionTuning
from jaxformer.tasks.language import LanguageModeling
from jaxformer.tasks.masked import MaskedLanguageModeling
from jaxformer.tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModeling,
    "translation": Translation,
    "masked_lm": MaskedLanguageModeling,
    "classification": Classification,
}


def stock_task(config: Config) -> Task:
    """The task that a config names. For `lm`, the data decides between running text and instructions."""
    return InstructionTuning() if config.task == "lm" and holds_instructions(config.data) else TASKS[config.task]()


__all__ = ["TASKS", "Classification", "LanguageModeling", "MaskedLanguageModeling", "Task", "Translation", "stock_task"]
