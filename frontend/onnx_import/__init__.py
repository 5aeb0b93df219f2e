"""This package imports an ONNX file by calling the builder, with one converter for each ONNX op."""

from graphc.support.discovery import import_all

import_all(__name__)
