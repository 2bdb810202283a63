"""A library of all the C++ in one folder."""

def cc_folder(name, exclude = [], **attributes):
    """Compiles it as one source, as setup.py does: most of a small file's time goes on headers."""
    sources = native.glob(["*.cc"], exclude = exclude)
    native.genrule(
        name = name + "_source",
        srcs = sources,
        outs = [name + "_source.cc"],
        cmd = "printf '#include \"%s\"\\n' $(SRCS) > $@",
    )
    native.cc_library(
        name = name,
        srcs = [name + "_source.cc"],
        hdrs = native.glob(["*.h"]),
        textual_hdrs = sources,
        **attributes
    )
