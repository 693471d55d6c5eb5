"""transformers, with the fault in its images that `load.fault` names."""

from dataclasses import replace

from harness.engines.transformers.backend import Transformers

FAULTS = {
    "swapped channels": lambda tiles: [tile[::-1].copy() for tile in tiles],
    "two tiles swapped": lambda tiles: [tiles[n] for n in (0, 2, 1, *range(3, len(tiles)))],
}


class FaultyImages(Transformers):
    def __init__(self, load):
        super().__init__(replace(load, options={}))
        processor, fault = self._vision.processor, FAULTS[load.options["fault"]]
        process = processor.process

        def with_the_fault(text, images):
            ids, tiles = process(text, images)
            return ids, fault(tiles)

        processor.process = with_the_fault


class RuinedTower(Transformers):
    def _see(self, prompt):
        seen = super()._see(prompt)
        return replace(seen, embeddings=[-rows for rows in seen.embeddings])
