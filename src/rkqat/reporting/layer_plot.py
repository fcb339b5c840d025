"""An analysis's figures by layer, as a plot."""

from matplotlib.figure import Figure

from rkqat.reporting.analysis_tables import TWINS, Analysis
from rkqat.reporting.plots import as_svg

HIGHEST_SNR_DB = 60  # an FP16 layer's would dwarf the rest


def draw_layers(analysis: Analysis) -> dict[str, str]:
    return as_svg({"Layer by layer": lambda: layers_figure(analysis)})


def layers_figure(analysis: Analysis) -> Figure | None:
    if not (layers := analysis["layers"]):
        return None
    figure, names = Figure((13, 7)), [layer["layer"] for layer in layers]
    cosines, ratios, shares = figure.subplots(3, 1, sharex=True)
    for twin, title in TWINS.items():
        if known := {place: layer[twin] for place, layer in enumerate(layers) if twin in layer}:
            cosines.plot([*known], [each["cosine"] for each in known.values()], ".-", label=title)
            capped = [min(each["snr_db"], HIGHEST_SNR_DB) for each in known.values()]
            ratios.plot([*known], capped, ".-")
    weights, outputs = (
        [100 * layer.get(key, 0) for layer in layers] for key in ("weights_share", "output_share")
    )
    shares.bar(range(len(layers)), outputs, color="C2", label="its output")
    shares.bar(range(len(layers)), weights, bottom=outputs, color="C4", label="its weights")
    shares.set_xticks(range(len(layers)), names, rotation=90, fontsize=6)
    shares.set(ylabel="% of the detections' error", xlim=(-1, len(layers)))
    cosines.set_ylabel("Cosine to float")
    ratios.set_ylabel("Signal to noise, dB")
    for axes in (cosines, shares):
        axes.legend(frameon=False)
    return figure
