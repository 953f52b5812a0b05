"""Turns stored records into padded batches."""
