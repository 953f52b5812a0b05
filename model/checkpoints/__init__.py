"""Reading pretrained weights by row range, and writing them out again."""
