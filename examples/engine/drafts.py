"""Guesses a sequence's next tokens from what followed its last ones before, as a tree.

That needs no second model, and pays when a reply quotes its prompt. A draft model would fill the
same tree.
"""


class Tree:
    """Node 0 is a sequence's last token. Every other is a guess at what follows its parent."""

    def __init__(self, root):
        self.tokens = [root]
        self.depths = [0]
        self.masks = [1]  # As Quire takes them: the bits of a node and of its ancestors.
        self._children = {}  # By parent and token.

    def add_branch(self, tokens, max_nodes):
        node = 0
        for token in tokens:
            if (node, token) not in self._children:
                child = len(self.tokens)
                if child == max_nodes:
                    return
                self._children[node, token] = child
                self.tokens.append(token)
                self.depths.append(self.depths[node] + 1)
                self.masks.append(self.masks[node] | 1 << child)
            node = self._children[node, token]

    def accepted_path(self, choices):
        """The nodes that the model agrees with, given that it chose choices[n] after node n."""
        path = [0]
        while (child := self._children.get((path[-1], choices[path[-1]]))) is not None:
            path.append(child)
        return path


def draft(tokens, max_nodes, max_depth=4):
    """Longer matches come first, and then later ones."""
    tree = Tree(tokens[-1])
    for length in 3, 2, 1:
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                tree.add_branch(tokens[end : end + max_depth], max_nodes)
    return tree
