"""Images, link by link: the layout of the tokens, the pixels, the tower with its projector, and the decoder."""
