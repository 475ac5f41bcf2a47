"""Which node labels name the domains of the core's levels."""

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.specs import Configuration, Node
from tidecell.specs.levels import RACK, path_of

NODE = "node"


class LevelLabels:
    """The levels of one configuration, as Kubernetes objects speak of them."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        levels, nodes = configuration.levels(), configuration.nodes.values()
        paths = [path_of(node, levels) for node in nodes]
        self.above_the_node = tuple(levels)  # Largest first.
        self._labels = levels | {NODE: (words.HOSTNAME,)}
        if RACK in levels:
            self._labels[RACK] = (words.RACK, *levels[RACK])
        self.by_label = {words.HOSTNAME: NODE}
        self.smallest = ""  # Of those above the node at which some node has a domain.
        self._by_level = {NODE: words.HOSTNAME}
        for depth, level in enumerate(levels):
            if any(path[depth] for path in paths):
                self.smallest = level
            for label in self._labels[level]:
                pairs = {
                    (value, path[depth])
                    for node, path in zip(nodes, paths, strict=True)
                    if (value := node.labels.get(label))
                }
                # Another label may overrule it on some nodes, and group them in another way.
                if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
                    self.by_label.setdefault(label, level)
                    if pairs:
                        self._by_level.setdefault(level, label)

    def label_for(self, word: str) -> str:
        """`word` is a label already, or else the name of a level."""
        return self._by_level.get(word, word)

    def depth_of(self, level: str) -> int:
        """The larger levels come first, and those inside a node last."""
        names = list(self._labels)
        return names.index(level) if level in names else len(names)

    def domain_of(self, node: Node, level: str) -> dict[str, str]:
        """The labels that a node shares with the others of its domain, if it is in one."""
        found: dict[str, str] = {}
        for name, labels in self._labels.items() if level in self._labels else ():
            own = next(({key: node.labels[key]} for key in labels if node.labels.get(key)), {})
            found |= own
            if name == level:
                return found if own else {}
        return {}
