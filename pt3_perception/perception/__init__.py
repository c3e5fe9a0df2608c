"""The segmenter, the detector and the tracker."""
