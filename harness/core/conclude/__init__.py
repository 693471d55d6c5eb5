"""The one judge of files, ranks and servers. It alone clears a doubt, blames a link and applies `xfail`."""
