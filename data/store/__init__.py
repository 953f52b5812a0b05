"""Datasets on disk: Bagz files of tf.Example records, with a manifest."""
