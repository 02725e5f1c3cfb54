"""One module for each format of recipe file, with `parse(text)` and `dump(table)`.

A module is imported when its format is first used, so `import talweg` needs none of the libraries.
"""
