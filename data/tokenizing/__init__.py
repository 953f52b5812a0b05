"""From text to the tokens that a model may be given."""
