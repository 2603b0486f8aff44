"""Image decoding: file formats, DICOM and intensity ranges."""
