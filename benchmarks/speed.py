"""Time shiftzoo and each alternative in one run. Use an otherwise idle machine.

python benchmarks/speed.py encoders IMAGES [--count 2000] [--zoo A,B]
python benchmarks/speed.py race IMAGES FEATURES
python benchmarks/speed.py sweeps FEATURES --zoo MAIN,AUXILIARY
python benchmarks/speed.py closed-form FEATURES [--zoo A,B]
python benchmarks/speed.py scale DIRECTORY [--count 469262]
python benchmarks/speed.py classes
python benchmarks/speed.py layout [--count 100000]
python benchmarks/speed.py interfaces FEATURES [--zoo A,B]
"""

import argparse
import importlib

SUITES = ("encoders", "race", "sweeps", "closed-form", "scale", "classes", "layout", "interfaces")


def main():
    """Run one suite with the paths and the options that were passed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--zoo")
    parser.add_argument("--count", type=int)
    arguments = parser.parse_args()
    module_name = arguments.suite.replace("-", "_")
    suite = importlib.import_module(f"suites.{module_name}")
    options = {"zoo": arguments.zoo, "count": arguments.count}
    passed_options = {name: value for name, value in options.items() if value}
    suite.run_suite(*arguments.paths, **passed_options)


if __name__ == "__main__":
    main()
