"""drprojects/DeepViewAgg: its transforms map made-up rooms to panoramas, for its KITTI-360 model."""

from pathlib import Path

from benchmarks.projects import Project, main


def take_steps(project: Project) -> str:
    log = project.run(Path(__file__).with_name("deepviewagg_steps.py"), project.device)
    return "".join(f"\n  {line}" for line in log.splitlines() if " images: " in line)


if __name__ == "__main__":
    main({"pyramid": take_steps})
