"""Defines the ops. Importing this package enters them all in the registry `OPS`."""

from graphc.support.discovery import import_all

import_all(__name__)
