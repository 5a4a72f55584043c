"""The settings of transformers, TRL, peft, Axolotl and LLaMA-Factory, as tables onto ours."""
