"""Gives every value a layout, and makes each change of layout a boxing."""
