# TensorFlow and the other requirements come from the `python3` on PATH: pass --test_env=PATH.

package(default_visibility = ["//visibility:public"])

py_library(
    name = "hvp_tf_lib",
    srcs = glob(["hvp_tf/**/*.py"]),
    data = ["hvp_tf/py.typed"],
)

py_library(
    name = "legacy_compat_lib",
    srcs = glob(["legacy_compat/**/*.py"]),
    deps = [":hvp_tf_lib"],
)

py_binary(
    name = "hvp-tf",
    srcs = ["hvp_tf/__main__.py"],
    main = "hvp_tf/__main__.py",
    deps = [":hvp_tf_lib"],
)

[
    py_binary(
        name = name,
        srcs = glob(["examples/*.py"]),
        imports = ["examples"],
        main = "examples/%s.py" % name,
        deps = [":legacy_compat_lib"],
    )
    for name in [
        "burgers",
        "constrained",
        "distributed_trpo",
        "eager_trpo",
        "export_graph",
        "influence",
        "keras_sharpness",
        "play",
        "spectrum",
        "trpo",
    ]
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        [
            "benchmarks/*.py",
            "tests/**/*.py",
        ],
        exclude = ["tests/**/test_*.py"],
    ),
    data = glob(["docs/*.md"]) + [
        "README.md",
        "pyproject.toml",
    ],
    deps = [":legacy_compat_lib"],
)

QUICK = [
    "tests/graph/test_products.py",
    "tests/runtime/test_function.py",
]

# One target a file, such as //:graph_test_products.
[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            path,
            "tests/__main__.py",
        ],
        args = [path],
        data = glob(["examples/*.py"]),
        main = "tests/__main__.py",
        tags = ["quick"] if path in QUICK else [],
        deps = [":test_support"],
    )
    for path in glob(["tests/**/test_*.py"])
]
