"""stepwatch tells PyTorch users where their time really goes."""

__version__ = "0.1.0"
