from benchmarks import kernels
from gpudcis.diagnostics.synthetic import draw_slide


def test_speed_command_lists_reference_function_per_kernel(monkeypatch, capsys):
    monkeypatch.setitem(kernels.SIDE_PX, "cpu", 256)
    monkeypatch.setattr(kernels, "MIN_DURATION_S", 0)
    kernels.main(["speed", "--device", "cpu"])
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()[2:]}
    assert rows["slic"][-1] == "segmentation.slic"
    assert rows["nuclei"][-1] == "none"


def test_gpu_call_count_per_block_is_bounded(tmp_path, capsys):
    """Each call has Python overhead, which can exceed the GPU time."""
    draw_slide(tmp_path / "slide.tif", size_mm=(0.55, 0.51), seed=3)
    kernels.main(["work", str(tmp_path / "slide.tif")])
    output = capsys.readouterr().out
    assert "1 of tissue, 1 of regions" in output
    counts = dict(
        zip(kernels.OPERATIONS, map(int, output.replace(",", "").split()[-len(kernels.OPERATIONS) :]), strict=True)
    )
    assert 50 < counts["kernel launches"] + counts["array operations"] < 330
    assert counts["synchronisations"] < 70
