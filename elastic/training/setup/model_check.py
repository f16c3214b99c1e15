"""Finding a model's errors before any worker starts."""

from elastic.errors import ConfigError, ElasticError
from elastic.models.weights import MOST_PARAMETERS
from elastic.tasks.base import Task
from elastic.tasks.requirements import check_positions
from elastic.training.optim.plan import OptimizerPlan
from elastic.training.setup.model import apply_training_options, build_model, on_any_machine


def check_model(task: Task, load_pretrained: bool) -> int | None:
    """Build the model with no weights, so that its errors come now. Returns its vocabulary's size.

    Of a pretrained model it reads only the names and shapes.
    """
    attention = str(task.config.model.config.get("attn_implementation"))
    if attention.startswith("flash_attention") and task.config.cluster.device == "cpu":
        raise ConfigError(
            f"model.config.attn_implementation: {attention} needs GPUs, and cluster.device is cpu"
        )
    task = on_any_machine(task)
    try:
        model = build_model(task)
    except ElasticError:
        raise
    except (
        ValueError,
        AssertionError,
        KeyError,
        TypeError,
        ArithmeticError,
        RuntimeError,
        IndexError,
    ) as error:
        raise ConfigError(
            f"model: cannot be built for task {task.config.task.type}: {error!r:.400}"
        ) from error
    if (count := sum(parameter.numel() for parameter in model.parameters())) > MOST_PARAMETERS:
        raise ConfigError(
            f"model: it has {count:,} parameters, over the limit of {MOST_PARAMETERS:,}; check its sizes"
        )
    apply_training_options(model, task)
    OptimizerPlan(task, model).check()
    if task.config.eval.generations and not task.defines("sample_generation"):
        raise ConfigError(f"eval.generations: task {task.config.task.type} writes no text; leave it out")
    if load_pretrained:  # A run that has begun goes on with the model that it has.
        task.vet_model()
    if load_pretrained and any(parameter.is_meta for parameter in model.parameters()):
        task.pretrained_weights(model)
    check_positions(task)
    return getattr(task.model_config.get_text_config(), "vocab_size", None) if task.model_config else None
