"""How a stored model is given images: its processor's rules for the data, and its tower."""

import functools
from dataclasses import dataclass, field

from data.errors import DataError
from data.images.library import ImageLibrary
from data.images.tilings import CropsAndWhole, FullBudget, OneSquare, OwnShape, Tiling
from data.text.tokenizer import Tokenizer
from model.formats.hf import towers
from model.formats.settings import Settings
from model.formats.stored import Original, StoredModel
from model.vision.config import Tower
from train.image_encoder import ImageEncoder

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters, by the numbers that processors store


@dataclass(frozen=True)
class Vision:
    """A model that can see."""

    stored: StoredModel
    original: Original  # with the processor's settings as they are applied
    tower: Tower
    _encoders: dict[str, ImageEncoder] = field(default_factory=dict)

    def encoder(self, library: ImageLibrary, dtype: str) -> ImageEncoder:
        """Always the same one, so that a run's trained model, its reference and its samplers share a tower."""
        if dtype not in self._encoders:
            self._encoders[dtype] = ImageEncoder(self.tower, self.stored, library, dtype)
        return self._encoders[dtype]


def vision_of(stored: StoredModel | None, most_tokens: int | None = None) -> Vision:
    """Refuses a model whose images we cannot read. Without `most_tokens`, its processor's own limit holds."""
    if not (stored and stored.original and towers.kind_of(stored.original)):
        family = stored and (stored.original.config.get("model_type") if stored.original else stored.family)
        name = f"the family {family}" if family else "this model"
        raise DataError(
            f"this example has an image, and podtune gives none to {name}. "
            f"It does to {', '.join(towers.SEEING)}. To leave a column of images unread, name it in data.ignore."
        )
    original = stored.original
    if most_tokens:
        original = towers.with_token_limit(original, stored.architecture, most_tokens)
    return Vision(stored, original, towers.read_tower(original, stored.architecture))


def _tiling(stored: StoredModel | None, tokenizer: Tokenizer, most_tokens: int | None) -> Tiling:
    vision = vision_of(stored, most_tokens)
    original, tower = vision.original, vision.tower
    processor, config = towers.processor_of(original), Settings(original.config, "config.json")

    def token(index: int) -> str:
        if index not in tokenizer.added:
            raise DataError(f"the tokenizer lacks token {index}, which the model has for images. Use the model's own.")
        return tokenizer.token(index)

    shared, side = (token(tower.token_id), tower.patch * tower.merge), tower.patch * tower.table_side
    if towers.kind_of(original) == "smolvlm":
        splits = processor.get("do_image_splitting", bool, True)
        return CropsAndWhole(
            *shared, processor.get("resample", int, LANCZOS), side, towers.longest_side(processor), splits
        )
    if towers.kind_of(original) == "gemma3":
        start, end = (
            token(config.get("boi_token_index", int, 255999)),
            token(config.get("eoi_token_index", int, 256000)),
        )
        return OneSquare(*shared, processor.get("resample", int, BILINEAR), f"\n\n{start}", f"{end}\n\n", side)
    if towers.kind_of(original) == "gemma4":
        start, end = token(config.get("boi_token_id", int, 255999)), token(config.get("eoi_token_id", int, 258882))
        return FullBudget(*shared, processor.get("resample", int, BICUBIC), start, end, tower.tile_tokens)
    start, end = (token(config.get(f"vision_{edge}_token_id", int)) for edge in ("start", "end"))
    return OwnShape(*shared, processor.get("resample", int, BICUBIC), start, end, *towers.pixel_bounds(processor))


def give_images(tokenizer: Tokenizer, stored: StoredModel | None, most_tokens: int | None) -> None:
    """Has the tokenizer write images as the model's processor does."""
    tiling = functools.partial(_tiling, stored, tokenizer, most_tokens)
    tokenizer.images = ImageLibrary(
        tokenizer.backend.token_to_id, tiling, bool(stored and towers.kind_of(stored.original))
    )
