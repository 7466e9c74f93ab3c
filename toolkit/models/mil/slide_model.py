"""A slide model as it is saved and applied: an ensemble, and a linear model of the covariates."""

from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from formats.errors import Refused
from formats.model import ModelFile, ModelMetadata
from formats.tensors import Array, Tensors
from toolkit.models.mil.batch import Batch, Instances, Shape, batches
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.member import Member
from toolkit.models.mil.settings import Settings
from toolkit.tasks.covariates import design_matrix
from toolkit.tasks.familiarity import Familiarity
from toolkit.tasks.targets import Targets

_OWN, _MAP_SCALE = "classifier.", "map_scale"


class SlideModel(nn.Module):
    """Gives predictions for bags or, if it was trained on them, for slides' features.

    With covariates, its outputs are the ensemble's times `slide_factors`, plus `with_slides` of
    the covariates. `without_slides` is the model of the covariates alone.
    """

    slide_factors: Tensor

    def __init__(self, metadata: ModelMetadata, members: Iterable[Member] | None = None) -> None:
        super().__init__()
        self.metadata, self.targets = metadata, Targets.of(metadata)
        self.settings = msgspec.convert(metadata.settings, Settings)
        self.head, self.shape = head_of(self.settings), shape_of(metadata)
        self.members = nn.ModuleList(
            members or (Member(self.shape, self.settings) for _ in range(self.settings.members))
        )
        self.familiarity: Familiarity | None = None
        self.map_scale: Array | None = None
        if covariates := metadata.covariates:
            width = design_matrix(covariates, np.empty((0, len(covariates)))).shape[1]
            self.register_buffer("slide_factors", torch.ones(self.shape.outputs))
            self.with_slides = nn.Linear(width, self.shape.outputs)
            self.without_slides = nn.Linear(width, self.shape.outputs)
        self.eval()

    @classmethod
    def load(cls, file: ModelFile) -> Self:
        prefix = "" if file.metadata.targets else "members.0."  # format 1.0 has one member
        weights = {
            prefix + name.removeprefix(_OWN): torch.tensor(array, dtype=torch.float32)
            for name, array in file.weights.items()
            if name.startswith(_OWN)
        }
        try:
            # Sizes in the metadata are checked against the weights before anything is allocated.
            with torch.device("meta"):
                model = cls(file.metadata)
            model.load_state_dict(weights, assign=True)
        except (msgspec.ValidationError, RuntimeError, TypeError) as error:
            raise Refused(
                f"This {file.metadata.model} model is not a slide model that this release can load "
                f"({str(error)[:200]}). Give a run of `toolkit train protomixer`."
            ) from error
        model.familiarity = Familiarity.from_tensors(file.weights, model.shape.dim)
        model.map_scale = scale = file.weights.get(_MAP_SCALE)
        shape = (model.shape.outputs, 4)
        if scale is not None and (scale.shape != shape or (np.diff(scale) < 0).any()):
            raise Refused("The model's colour scale is damaged. Copy the model again.")
        return model

    def file(self) -> ModelFile:
        weights = {_OWN + name: value.cpu().numpy() for name, value in self.state_dict().items()}
        if self.map_scale is not None:
            weights[_MAP_SCALE] = self.map_scale
        metadata = msgspec.structs.replace(self.metadata, targets=self.targets.specs)
        return ModelFile(
            metadata, weights | (self.familiarity.tensors() if self.familiarity else {})
        )

    @torch.no_grad()
    def votes(self, batch: Batch) -> Tensor:
        """Vectors × outputs: what each vector adds to its slide's outputs."""
        return torch.stack([member(batch) for member in self.members]).mean(dim=0)

    def predict(self, samples: Iterable[Instances], covariates: Array | None = None) -> Array:
        """A row for each sample, with the columns that `targets.predicted` names."""
        found = [np.empty((0, self.shape.outputs), np.float32)]
        for batch in batches(map(self.prepared, samples)):
            found.append((batch.member.float() @ self.votes(batch)).cpu().numpy())
        variants = [outputs := np.concatenate(found)]
        if self.metadata.covariates:
            assert covariates is not None
            design = design_matrix(self.metadata.covariates, covariates)
            with torch.no_grad():
                inputs = self.slide_factors.new_tensor(design)
                both = inputs.new_tensor(outputs) * self.slide_factors + self.with_slides(inputs)
                variants = [both.cpu().numpy(), outputs, self.without_slides(inputs).cpu().numpy()]
        return np.hstack(
            [
                task.predict(variant[:, span])
                for views, span in zip(self.targets.views, self.targets.spans, strict=True)
                for task, variant in zip(views.values(), variants, strict=True)
            ]
        )

    def unfamiliar(self, sample: Instances) -> bool | None:
        """None for a model that cannot tell."""
        if self.familiarity is None:
            return None
        return bool(self.familiarity.unfamiliar(sample.mean()[None].numpy())[0])

    def contributions(self, tensors: Tensors) -> Array:
        """Rows × outputs: how far each prototype, then each exemplar, speaks for each output.

        `tensors` is a bag's (`Bag.tensors()`), or a slide's features. For classes, the softmax of
        the sum over the rows is the slide's probabilities, before any covariates.
        """
        batch = Batch.of([self.prepared(Instances.from_tensors(tensors))])
        return self.targets.evidence(self.votes(batch).cpu().numpy())

    def prepared(self, sample: Instances) -> Instances:
        if self.head.fixed_rows:
            sample = sample.reduced(self.shape.k or 1)
        device = next(self.parameters()).device
        return Instances(sample.vectors.to(device), sample.counts.to(device))


def shape_of(metadata: ModelMetadata) -> Shape:
    recipe = metadata.recipe
    k = recipe.clustering.k if recipe.clustering else None
    return Shape(recipe.dim or 0, k, len(Targets.of(metadata).outputs))
