"""RetNet as a `transformers` model. Importing this package registers `model_type: retnet`.

An export carries a copy of the three modules beside this one, so they import nothing from `elastic`.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_retnet import RetNetConfig
from .modeling_retnet import RetNetForCausalLM, RetNetModel, RetNetState

__all__ = ["RetNetConfig", "RetNetForCausalLM", "RetNetModel", "RetNetState"]

AutoConfig.register(RetNetConfig.model_type, RetNetConfig)
AutoModel.register(RetNetConfig, RetNetModel)
AutoModelForCausalLM.register(RetNetConfig, RetNetForCausalLM)
RetNetConfig.register_for_auto_class()
RetNetForCausalLM.register_for_auto_class("AutoModelForCausalLM")
