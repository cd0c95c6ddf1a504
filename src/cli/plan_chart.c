/* A plan as an SVG chart: the cache's size against the context, for each kind, on log scales. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/sizes.h"
#include "checkpoint/files.h"
#include "cli/plan.h"

enum { WIDTH = 860, HEIGHT = 520, LEFT = 92, RIGHT = 650, TOP = 76, BOTTOM = 456 };
enum { POINTS = 241, LABEL_HEIGHT = 17, MAX_TICKS = 11, MAX_TITLE_BYTES = 56 };

/* From 2^low to 2^high. */
typedef struct axis {
    int low, high;
} axis;

typedef struct curve {
    wh_variant kind;
    const wh_layer_config *layer;
    double bytes[POINTS];
    double label_y;
} curve;

typedef struct chart {
    const wh_estimate *e;
    axis x, y;
    int tokens[POINTS];
    curve curves[WH_VARIANTS];
    int curve_count;
} chart;

static double place(axis a, double value, int from, int to) {
    return from + (to - from) * (log2(value) - a.low) / (a.high - a.low);
}

static double x_of(const chart *c, double tokens) { return place(c->x, tokens, LEFT, RIGHT); }
static double y_of(const chart *c, double bytes) { return place(c->y, bytes, BOTTOM, TOP); }

/* ---- The data ---- */

static wh_status add_curve(chart *c, wh_variant kind) {
    const wh_model_config *config = &c->e->alternatives[kind].config;
    curve *added = &c->curves[c->curve_count++];
    *added = (curve){kind, wh_typical_layer(config)};
    wh_workload one = c->e->workload;
    one.batch = 1;
    if (kind == WH_MLA) one.value_type = one.type;
    for (int i = 0; i < POINTS; i++) {
        wh_footprint footprint;
        one.tokens = c->tokens[i];
        WH_TRY(wh_footprint_of(config, &one, &footprint));
        added->bytes[i] = (double)footprint.total_bytes * c->e->workload.batch;
    }
    return WH_OK;
}

/* Each label stands at its curve's end, or just below the label of a higher curve. */
static void place_labels(chart *c) {
    for (double below = TOP;;) {
        curve *highest = NULL;
        for (curve *next = c->curves; next < c->curves + c->curve_count; next++)
            if (next->label_y == 0 &&
                (!highest || next->bytes[POINTS - 1] > highest->bytes[POINTS - 1]))
                highest = next;
        if (!highest) return;
        highest->label_y = fmax(below, y_of(c, highest->bytes[POINTS - 1]));
        below = highest->label_y + LABEL_HEIGHT;
    }
}

static wh_status lay_out(chart *c) {
    enum { FIRST = 7, LEAST_LAST = 12 };
    const wh_estimate *e = c->e;
    double tokens = log2(e->workload.tokens), context = log2(fmax(e->config.context, 1));
    c->x = (axis){(int)fmin(FIRST, tokens), (int)ceil(fmax(LEAST_LAST, fmax(tokens, context)))};
    for (int i = 0; i < POINTS; i++)
        c->tokens[i] = (int)lround(exp2(c->x.low + (c->x.high - c->x.low) * i / (POINTS - 1.0)));
    for (wh_variant kind = 0; kind < WH_VARIANTS; kind++)
        if (e->alternatives[kind].config.layer_count) WH_TRY(add_curve(c, kind));

    double least = e->memory ? (double)e->memory : INFINITY, most = (double)e->memory;
    for (int i = 0; i < c->curve_count; i++) {
        least = fmin(least, c->curves[i].bytes[0]);
        most = fmax(most, c->curves[i].bytes[POINTS - 1]);
    }
    c->y = (axis){(int)floor(log2(least)), (int)floor(log2(most)) + 1};
    place_labels(c);
    return WH_OK;
}

/* ---- The drawing ---- */

static void draw_line(FILE *svg, double x1, double y1, double x2, double y2, const char *style) {
    fprintf(svg, "<path d='M%.1f %.1fL%.1f %.1f' %s/>\n", x1, y1, x2, y2, style);
}

/* The caller writes the text and closes the element. */
static void open_text(FILE *svg, double x, double y, const char *style) {
    fprintf(svg, "<text x='%.1f' y='%.1f' %s>", x, y, style);
}

static void draw_title(FILE *svg, const wh_estimate *e, const char *name) {
    open_text(svg, LEFT, 32, "font-size='18' font-weight='bold' fill='#111'");
    fputs(name ? "KV cache of " : "KV cache", svg);
    if (name && strlen(name) > MAX_TITLE_BYTES) { /* a path's end says the most */
        name += strlen(name) - MAX_TITLE_BYTES;
        while ((*name & 0xC0) == 0x80) name++;
        fputs("...", svg);
    }
    if (name) plan_write_text(svg, name, true);
    fputs("</text>\n", svg);

    const wh_workload *w = &e->workload;
    open_text(svg, LEFT, 54, "");
    fprintf(svg,
            "%s sequence%s in %s. The bold line is the model as it is. Both scales are "
            "logarithmic.</text>\n",
            plan_format_number(w->batch).text, cli_plural(w->batch), plan_format_types(w).text);
}

static int tick_step(axis a) { return (int)wh_ceil_div(a.high - a.low, MAX_TICKS); }

static void draw_axes(FILE *svg, const chart *c) {
    static const char *const counts[] = {"", "k", "M", "G"};
    static const char *const sizes[] = {"B",   "KiB", "MiB", "GiB", "TiB",
                                        "PiB", "EiB", "ZiB", "YiB"};
    const char *grid = "stroke='#e4e4e4'";
    for (int power = c->x.high; power >= c->x.low; power -= tick_step(c->x)) {
        double x = x_of(c, exp2(power));
        draw_line(svg, x, TOP, x, BOTTOM, grid);
        open_text(svg, x, BOTTOM + 20, "text-anchor='middle'");
        fprintf(svg, "%d%s</text>\n", 1 << power % 10, counts[power / 10]);
    }
    for (int step = tick_step(c->y), power = (int)wh_round_up(c->y.low, step); power <= c->y.high;
         power += step) {
        double y = y_of(c, exp2(power));
        draw_line(svg, LEFT, y, RIGHT, y, grid);
        open_text(svg, LEFT - 8, y + 4, "text-anchor='end'");
        fprintf(svg, "%d %s</text>\n", 1 << power % 10, sizes[power / 10]);
    }
    fprintf(svg, "<path d='M%d %dV%dH%d' fill='none' stroke='#888'/>\n", LEFT, TOP, BOTTOM, RIGHT);
    open_text(svg, (LEFT + RIGHT) / 2.0, BOTTOM + 44, "text-anchor='middle'");
    fputs("context, in tokens (1k = 1,024)</text>\n", svg);
    fprintf(svg,
            "<text transform='translate(20 %d) rotate(-90)' text-anchor='middle'>size of the "
            "cache</text>\n",
            (TOP + BOTTOM) / 2);
}

static void draw_curve(FILE *svg, const chart *c, const curve *line, bool own) {
    static const char *const colours[WH_VARIANTS] = {"#c44e00", "#0068a8", "#007f5c", "#a3489b"};
    const char *colour = colours[line->kind];
    fprintf(svg,
            "<polyline fill='none' stroke='%s' stroke-width='%s' stroke-linejoin='round' points='",
            colour, own ? "4" : "1.75");
    for (int i = 0; i < POINTS; i++)
        fprintf(svg, "%s%.1f,%.1f", i ? " " : "", x_of(c, c->tokens[i]), y_of(c, line->bytes[i]));
    fprintf(svg, "'/>\n<text x='%d' y='%.1f' fill='%s'%s>%s</text>\n", RIGHT + 10,
            line->label_y + 4, colour, own ? " font-weight='bold'" : "",
            plan_format_kind(line->layer).text);
}

/* The memory that was given, and the point that the report is about. */
static void draw_marks(FILE *svg, const chart *c) {
    const wh_estimate *e = c->e;
    if (e->memory) {
        double y = y_of(c, (double)e->memory);
        draw_line(svg, LEFT, y, RIGHT, y, "stroke='#444' stroke-dasharray='6 4'");
        open_text(svg, LEFT + 8, y + (y < TOP + LABEL_HEIGHT ? 16 : -6), "");
        fprintf(svg, "memory: %s</text>\n", cli_format_size((double)e->memory).text);
    }
    double bytes = (double)e->footprint.total_bytes;
    fprintf(svg, "<circle cx='%.1f' cy='%.1f' r='5' fill='#fff' stroke='#111' stroke-width='2'/>\n",
            x_of(c, e->workload.tokens), y_of(c, bytes));
    fprintf(svg, "<circle cx='%d' cy='%d' r='5' fill='#fff' stroke='#111' stroke-width='2'/>\n",
            RIGHT + 15, BOTTOM + 40);
    open_text(svg, RIGHT + 26, BOTTOM + 44, "");
    fprintf(svg, "%s at %s</text>\n", cli_format_size(bytes).text,
            plan_format_number(e->workload.tokens).text);
}

wh_status plan_save_chart(const wh_estimate *e, const char *name, const char *path) {
    chart c = {e};
    WH_TRY(lay_out(&c));
    FILE *svg = fopen(path, "we");
    if (!svg) return wh_path_fail("write", path);
    fprintf(svg,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
            "font-family='Helvetica, Arial, sans-serif' font-size='13' fill='#444'>\n"
            "<rect width='100%%' height='100%%' fill='#fff'/>\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT);
    draw_title(svg, e, name);
    draw_axes(svg, &c);
    wh_variant own = wh_variant_of(wh_typical_layer(&e->config));
    for (int i = 0; i < c.curve_count; i++)
        draw_curve(svg, &c, &c.curves[i], c.curves[i].kind == own);
    draw_marks(svg, &c);
    fputs("</svg>\n", svg);
    bool failed = ferror(svg);
    if (fclose(svg) == 0 && !failed) return WH_OK;
    wh_status status = wh_path_fail("write", path);
    /* Half a chart is removed. The path may be a link, to a file or to a device. */
    char target[PATH_MAX];
    struct stat info;
    if (realpath(path, target) && stat(target, &info) == 0 && S_ISREG(info.st_mode)) remove(target);
    return status;
}
