"""MoVL: a visual prompt and a linear probe that adapt a frozen backbone."""
