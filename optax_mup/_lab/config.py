from pydantic import BaseModel


class ModelConfig(BaseModel):
    width: int = 128
    layers: int = 2
    head_size: int = 32
