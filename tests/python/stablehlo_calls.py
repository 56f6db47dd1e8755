"""Runs one StableHLO operation on NumPy's arrays, complex ones included, with no framework."""

import numpy as np

import pumice

_ELEMENTS = {"f": "f{}", "c": "complex<f{}>", "i": "i{}", "u": "ui{}"}


def type_of(array):
    bits = 8 * array.real.dtype.itemsize
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{_ELEMENTS[array.dtype.kind].format(bits)}>"


def parts_of(array):
    return {"real": array.real, "imag": array.imag} if np.iscomplexobj(array) else {"": array}


def compiled(device, name, operands, results, attributes="", **options):
    """A function for operands like these. Of `results`, only the shapes and types count."""
    arguments, body, returned = [], [], {}
    for index, operand in enumerate(operands):
        arguments += [f"%x{index}{suffix}: {type_of(part)}" for suffix, part in parts_of(operand).items()]
        if np.iscomplexobj(operand):
            body.append(f"%x{index} = stablehlo.complex %x{index}real, %x{index}imag : {type_of(operand)}")
    names = ", ".join(f"%x{index}" for index in range(len(operands)))
    signature = " -> ".join(f"({', '.join(map(type_of, arrays))})" for arrays in (operands, results))
    body.append(f'%y:{len(results)} = "{name}"({names}) {{{attributes}}} : {signature}')
    for index, result in enumerate(results):
        for suffix, part in parts_of(result).items():
            returned[f"%{suffix}{index}" if suffix else f"%y#{index}"] = type_of(part)
            if suffix:
                body.append(
                    f"%{suffix}{index} = stablehlo.{suffix} %y#{index} : ({type_of(result)}) -> {type_of(part)}"
                )
    types = ", ".join(returned.values())
    body.append(f"return {', '.join(returned)} : {types}")
    text = f"func.func @main({', '.join(arguments)}) -> ({types}) {{\n" + "\n".join(body) + "\n}"
    model = pumice.load(text.encode(), device, **options)

    def run(*arrays):
        parts = iter(model.run(*(part.copy() for array in arrays for part in parts_of(array).values())).values())
        joined = [np.empty_like(result) for result in results]
        for result in joined:
            for part in parts_of(result).values():
                part[...] = next(parts)
        return joined

    return run


def call(device, name, operands, results, attributes=""):
    return compiled(device, name, operands, results, attributes)(*operands)
