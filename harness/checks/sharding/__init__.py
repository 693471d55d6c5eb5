"""The checks of a model that is split over ranks."""
