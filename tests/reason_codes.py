"""Reading every reason code from the source, wherever its files are.

It starts from the `code` of `Reason` and `Problem`, and follows each value back through variables,
parameters and fields until it comes to a string, an enum or a `Literal`. Names are matched without
their modules. An expression that it cannot follow is an error, so that no code is missed.
"""

import ast
from collections import defaultdict
from functools import cached_property
from itertools import product

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


class Source:
    def __init__(self, root):
        self.calls, self.classes = defaultdict(list), defaultdict(list)
        self.constants, self.followed = defaultdict(list), set()
        for path in root.rglob("*.py"):
            module = ast.parse(path.read_text())
            module.scopes, module.path = [module], path
            for node in ast.walk(module):
                scopes = [node, *node.scopes] if isinstance(node, FUNCTIONS) else node.scopes
                for child in ast.iter_child_nodes(node):
                    child.scopes = scopes  # The innermost first, and the module last.
                if isinstance(node, ast.Call):
                    self.calls[name_of(node.func)].append(node)
                elif isinstance(node, ast.ClassDef):
                    self.classes[node.name].append(node)
            for node in module.body:
                for name, value in bindings(node):
                    self.constants[name].append(value)

    @cached_property
    def codes(self):
        return self.of_field("code", ["Reason", "Problem"])

    def values(self, *nodes):
        return {value for node in nodes for value in self.of(node)}

    def of(self, node):
        # A code that is passed on from another reason leads back to where it has been.
        if node in self.followed:
            return set()
        self.followed.add(node)
        match node:
            case ast.Constant(value=value):
                return {value} if isinstance(value, str) else set()
            case ast.JoinedStr(values=parts):
                return set(map("".join, product(*map(self.anew, parts))))
            case ast.IfExp(body=one, orelse=other):
                return self.values(one, other)
            case ast.BoolOp(values=parts) | ast.Dict(values=parts) | ast.Tuple(elts=parts):
                return self.values(*parts)
            case ast.Attribute(value=inner, attr="value") | ast.FormattedValue(value=inner):
                return self.of(inner)
            case ast.Subscript(value=inner) | ast.Call(func=ast.Name(id="str"), args=[inner]):
                return self.of(inner)
            case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[_, *default]):
                return self.values(table, *default)
            case ast.Attribute(value=ast.Name(id=kind), attr=name) if name in self.members(kind):
                return {self.members(kind)[name]}
            case ast.Attribute(value=owner, attr=name):
                annotation = getattr(parameter_of(owner)[1], "annotation", None)
                kinds = [name_of(annotation)] if name_of(annotation) in self.classes else None
                if any(self.fields(name, kinds)):
                    return self.of_field(name, kinds)
            case ast.Name() if keys := self.keys_for(node):
                return self.values(*keys)
            case ast.Name(id=name):
                function, parameter = parameter_of(node)
                inside = ast.walk(node.scopes[-2]) if len(node.scopes) > 1 else ()
                given = [value for each in inside for key, value in bindings(each) if key == name]
                if parameter:
                    return self.values(*given) | self.of_parameter(function, parameter)
                if given := given or self.constants[name]:
                    return self.values(*given)
        where = f"{node.scopes[-1].path}:{node.lineno}"
        raise AssertionError(f"{where}: cannot tell which codes `{ast.unparse(node)}` may be")

    def anew(self, node):
        """All its values, even if some have been found before."""
        before, self.followed = self.followed, set()
        found, self.followed = self.of(node), before
        return found

    def keys_for(self, variable):
        """A variable by which its function looks something up in a table is one of its keys."""
        for node in ast.walk(variable.scopes[0]):
            match node:
                case ast.Subscript(value=ast.Name(id=table), slice=ast.Name(id=variable.id)):
                    return [k for each in self.constants[table] for k in getattr(each, "keys", ())]
        return []

    def of_parameter(self, function, parameter):
        names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
        defaults = dict(zip(reversed(names), reversed(function.args.defaults), strict=False))
        default = filter(None, [defaults.get(parameter.arg)])
        return self.choices(parameter.annotation) or self.values(
            *default, *self.arguments(function, names, parameter.arg)
        )

    def of_field(self, name, kinds):
        found = set()
        for kind, names, field in self.fields(name, kinds):
            found |= self.choices(field.annotation)
            if name_of(field.annotation) == "str":
                found |= self.values(*self.arguments(kind, names, name))
        return found

    def fields(self, name, kinds):
        for kind in (each for key in kinds or list(self.classes) for each in self.classes[key]):
            own = {name_of(f.target): f for f in kind.body if isinstance(f, ast.AnnAssign)}
            if name in own:
                yield kind, list(own), own[name]

    def arguments(self, callee, names, name):
        for call in self.calls[callee.name]:
            if not callee.name.startswith("_") or call.scopes[-1] is callee.scopes[-1]:
                given = dict(zip(names, call.args, strict=False))
                given |= {each.arg: each.value for each in call.keywords}
                yield from filter(None, [given.get(name)])

    def choices(self, annotation):
        """Of an enum or a `Literal`. Other types have none."""
        match annotation:
            case ast.BinOp(left=left, right=right):
                return self.choices(left) | self.choices(right)
            case ast.Subscript(value=ast.Name(id="Literal"), slice=listed):
                return self.anew(listed)
            case ast.Name(id=name):
                return set(self.members(name).values()).union(
                    *map(self.choices, self.constants[name])
                )
        return set()

    def members(self, name):
        kinds = self.classes.get(name, ())
        enums = (each for each in kinds if "Enum" in "".join(map(ast.unparse, each.bases)))
        pairs = (pair for each in enums for line in each.body for pair in bindings(line))
        return {key: getattr(value, "value", key.lower()) for key, value in pairs}


def parameter_of(node):
    for function in node.scopes[:-1] if isinstance(node, ast.Name) else ():
        for parameter in function.args.args + function.args.kwonlyargs:
            if parameter.arg == node.id:
                return function, parameter
    return None, None


def bindings(node):
    """The names that a statement assigns, each with the expression that it takes a value from."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            return list(zip(map(name_of, names), values, strict=False))
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return [(name, value)]
        case ast.AnnAssign(target=ast.Name(id=name), value=value) if value:
            return [(name, value)]
        case ast.NamedExpr(target=ast.Name(id=name), value=value):
            return [(name, value)]
        case ast.For(target=ast.Name(id=name), iter=value):
            return [(name, value)]
    return []
