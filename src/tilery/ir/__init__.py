"""The intermediate representation: expressions, statements, and the tools that walk and check them."""

from tilery.ir import expressions as expressions  # first: it and `build` refer to each other
