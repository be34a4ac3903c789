from graphlathe.rewrite import Rules

RULES = Rules()
