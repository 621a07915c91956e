// DIVeR's renderer as a fragment shader: exact traversal, the mean feature of each chord, and the decoder.
// Weights are written into the source as constants, since uniforms have too little room on a phone.

const ROW = 4096; // texels across a texture, which the shader reads as one long array

const glsl = (type, values) => `${type}(${values.flat().map((x) => x.toExponential(7))})`;
const quads = (length, make) => Array.from({ length: length / 4 }, (_, i) => make(i, 4 * i, 4 * i + 4));
const quad = (vector, i) => glsl("vec4", vector.slice(4 * i, 4 * i + 4));

// Statements that set OUT0, OUT1, … from the vec4s IN0, IN1, … and a matrix [inputs][outputs].
function dense(out, input, matrix, start, relu) {
  return quads(matrix[0].length, (o, left, right) => {
    const block = (top, bottom) => glsl("mat4", matrix.slice(top, bottom).map((row) => row.slice(left, right)));
    const terms = quads(matrix.length, (i, top, bottom) => `${block(top, bottom)} * ${input}${i}`);
    const sum = [start(o), ...terms].join(" + ");
    return `${out}${o} = ${relu ? `max(${sum}, 0.)` : sum};`;
  }).join("\n");
}

function partSource(part, n) {
  const width = part.density.length, hidden = part.second.length ? "g" : "h";
  const names = (prefix, length) => quads(length, (i) => prefix + i);
  return `
Walk walk${n};
Path path${n};
vec4 ${names(`shift${n}_`, width)}; // the direction's term in the colour layer

void onward${n}() { // to the next piece that has a hit, if this one has no more
  while (walk${n}.depth == NEVER && path${n}.more) {
    Piece piece = ${part.contracted ? "contractedPiece" : "wholeRay"}(path${n});
    walk${n} = begin(piece, ${glsl("vec4", part.frame)}, ivec3(${part.shape}), ${part.start});
  }
}

void begin${n}(vec3 start, vec3 ray) {
  mat3 linear = transpose(${glsl("mat3", part.linear)});
  vec3 stretch = ${glsl("vec3", part.stretch)}, origin = linear * start + ${glsl("vec3", part.offset)};
  path${n} = Path(stretch * origin, stretch * (linear * ray), 0., -NEVER, true);
  walk${n}.depth = NEVER;
  onward${n}();
  if (walk${n}.depth == NEVER) return;
  vec3 d = normalize(linear * ray), a = PI * d;
  vec4 v0 = vec4(d, sin(a.x)), v1 = vec4(sin(a.yz), cos(a.xy)), v2 = vec4(cos(a.z), sin(2. * a)),
    v3 = vec4(cos(2. * a), sin(4. * a.x)), v4 = vec4(sin(4. * a.yz), cos(4. * a.xy)),
    v5 = vec4(cos(4. * a.z), sin(8. * a)), v6 = vec4(cos(8. * a), 1.);
  ${dense(`shift${n}_`, "v", part.view, () => "vec4(0.)", false)}
}

vec4 shade${n}() { // colour and optical depth
  vec4 ${names("f", 32)}, ${names("h", width)}, ${names("g", width)}, ${names("m", width)}, c0;
  chordMean(walk${n}, ${names("f", 32)});
  ${dense("h", "f", part.first, (o) => quad(part.firstBias, o), true)}
  ${part.second.length ? dense("g", "h", part.second, (o) => quad(part.secondBias, o), true) : ""}
  vec4 bias = ${quad(part.headBias, 0)};
  float tau = bias.a + ${quads(width, (i) => `dot(${hidden}${i}, ${quad(part.density, i)})`).join(" + ")};
  if (tau <= 0.) return vec4(0.);
  ${part.smooth.length ? `tau = smoothDepth(walk${n}, tau, ${glsl("vec3", part.smooth)});` : ""}
  ${dense("m", hidden, part.mix, (o) => `shift${n}_${o}`, true)}
  ${dense("c", "m", part.colour, () => "bias", false)}
  return vec4(1. / (1. + exp(-c0.rgb)), tau);
}`;
}

function fragmentSource({ parts, background, planes, near, contraction }) {
  const each = (make, between = "\n") => parts.map(make).join(between);
  return `#version 300 es
precision highp float;
precision highp int;
uniform highp usampler2D cells; // a vertex's row << 7 | 0 in a voxel, or else the distance to the nearest
uniform highp sampler2D features; // eight texels a vertex
uniform vec3 eye;
uniform mat3 rays; // from a pixel to its direction
out vec4 pixel;
const float PI = 3.14159265, NEVER = 1e30, STOP = 0.002, SHORTEST = 1e-4, GAUSS = 0.28867513;

ivec2 texel(int index) { return ivec2(index & ${ROW - 1}, index >> ${Math.log2(ROW)}); }

// A ray at the t where it enters a region, with the slope of the last region's reach. See contraction_torch.py.
struct Path { vec3 origin, ray; float t, slope; bool more; };
struct Piece { vec3 origin, ray; float last; vec3 timing; }; // straight, from s = 0 to last

Piece wholeRay(inout Path p) {
  p.more = false;
  return Piece(p.origin, p.ray, NEVER, vec3(0., 1., 0.));
}

vec3 normalOf(int face) { return vec3(equal(ivec3(face), ivec3(0, 1, 2))) - vec3(equal(ivec3(face), ivec3(3, 4, 5))); }
vec2 reachOf(Path p, int face) { return face == 6 ? vec2(1., 0.) : normalOf(face) * mat2x3(p.origin, p.ray); }
float crossing(vec2 line) { return line.y > 0. ? -line.x / line.y : NEVER; }

Piece contractedPiece(inout Path p) {
  const vec3 CONTRACTION = ${glsl("vec3", contraction)};
  const float ARM = CONTRACTION.x, HORIZON = CONTRACTION.y, GAP = CONTRACTION.z;
  float most = -NEVER, next = NEVER, horizon = NEVER;
  int region = 6;
  for (int face = 0; face < 7; face++) {
    vec2 line = reachOf(p, face);
    if (line.y > p.slope && line.x + line.y * p.t > most) { most = line.x + line.y * p.t; region = face; }
  }
  vec2 line = reachOf(p, region);
  for (int face = 0; face < 7; face++) {
    next = min(next, crossing(reachOf(p, face) - line));
    horizon = min(horizon, crossing(reachOf(p, face) - vec2(HORIZON, 0.)));
  }
  vec2 span = vec2(p.t, max(min(next, horizon), p.t)), reach = clamp(line.x + line.y * span, 1., HORIZON);
  p = Path(p.origin, p.ray, span.y, line.y, next < horizon && line.y > p.slope);
  span += vec2(GAP, -GAP) * reach * reach / length(p.ray);
  reach = max(line.x + line.y * span, 1.);
  vec3 sideways = (p.origin + span.x * p.ray) / reach.x, outward = ARM * normalOf(region);
  vec3 ray = p.ray - line.y * (sideways - outward / reach.x);
  return Piece(sideways + outward * (1. - 1. / reach.x), ray, (span.y - span.x) / reach.y, vec3(span.x, reach.x, line.y));
}

// A piece in one grid, at its next chord: through the voxel at cell, from s = enter to leave. Its depth is a t.
struct Walk { vec3 origin, ray, timing; ivec3 shape; int start; ivec3 cell, next; float enter, leave, last, depth; };

int lookUp(Walk w, ivec3 cell) {
  return int(texelFetch(cells, texel(w.start + (cell.x * w.shape.y + cell.y) * w.shape.z + cell.z), 0).r);
}

void advance(inout Walk w) {
  vec3 ahead = step(0., w.ray);
  w.depth = NEVER;
  while (w.leave < w.last && all(greaterThanEqual(w.next, ivec3(0))) && all(lessThan(w.next, w.shape - 1))) {
    int clear = lookUp(w, w.next) & 127, reach = max(clear - 1, 0);
    // Leave the whole empty block. No axis steps back, so the walk ends whatever the rounding.
    ivec3 stride = ivec3(2. * ahead - 1.), last = w.next + stride * reach;
    vec3 exits = (vec3(last) + ahead - w.origin) / w.ray;
    float leave = min(exits.x, min(exits.y, exits.z));
    ivec3 inside = clamp(ivec3(floor(w.origin + leave * w.ray)), min(w.next, last), max(w.next, last));
    w.cell = w.next;
    w.next = inside + ivec3(lessThanEqual(exits, vec3(leave))) * (last + stride - inside);
    w.enter = w.leave;
    w.leave = max(min(leave, w.last), w.enter);
    if (clear == 0 && (w.leave - w.enter) * length(w.ray) > SHORTEST) {
      float s = (w.enter + w.leave) / 2.;
      w.depth = w.timing.x + w.timing.y * s / (1. - w.timing.z * s);
      return;
    }
  }
}

Walk begin(Piece piece, vec4 frame, ivec3 shape, int start) {
  vec3 origin = (piece.origin - frame.xyz) * frame.w, ray = piece.ray * frame.w;
  ray = mix(ray, vec3(1e-20), lessThan(abs(ray), vec3(1e-20)));
  vec3 a = -origin / ray, b = (vec3(shape - 1) - origin) / ray, near = min(a, b), far = max(a, b);
  float t = max(max(near.x, near.y), max(near.z, 0.));
  ivec3 cell = clamp(ivec3(floor(origin + t * ray)), ivec3(0), shape - 2);
  Walk w = Walk(origin, ray, piece.timing, shape, start, cell, cell, t, t, piece.last, NEVER);
  if (t < min(far.x, min(far.y, far.z))) advance(w);
  return w;
}

// Two Gauss points integrate the trilinear features exactly. Vertices are numbered with z fastest.
void chordMean(Walk w, ${quads(32, (i) => `out vec4 f${i}`)}) {
  vec3 middle = w.origin + (w.enter + w.leave) / 2. * w.ray - vec3(w.cell), arm = GAUSS * (w.leave - w.enter) * w.ray;
  ${quads(32, (i) => `f${i} = `).join("")}vec4(0.);
  for (int corner = 0; corner < 8; corner++) {
    ivec3 side = ivec3(corner >> 2, corner >> 1 & 1, corner & 1);
    vec3 p = abs(vec3(1 - side) - middle + arm), q = abs(vec3(1 - side) - middle - arm);
    float weight = (p.x * p.y * p.z + q.x * q.y * q.z) / 2.;
    ivec2 at = texel(8 * (lookUp(w, w.cell + side) >> 7));
    ${quads(32, (i) => `f${i} += weight * texelFetch(features, at + ivec2(${i}, 0), 0);`).join("\n")}
  }
}

float smoothDepth(Walk w, float raw, vec3 k) { // see optical_depth in decoder_torch.py
  return (exp(k.x * min(raw, k.z)) - 1.) * k.y * (w.leave - w.enter) * length(w.ray);
}
${each(partSource)}

// Narrows the span of t to the inner side of one face of the crop box.
void clip(inout vec2 span, vec3 ray, vec4 plane) {
  float slope = dot(plane.xyz, ray), t = -dot(plane, vec4(eye, 1.)) / (slope == 0. ? 1e-20 : slope);
  span = slope >= 0. ? vec2(max(span.x, t), span.y) : vec2(span.x, min(span.y, t));
}

void main() {
  vec3 ray = rays * vec3(gl_FragCoord.xy, 1.), colour = vec3(0.);
  vec2 span = vec2(${glsl("float", [near])} / length(ray), NEVER);
  ${planes.map((plane) => `clip(span, ray, ${glsl("vec4", plane)});`).join("\n")}
  float light = 1., last = span.y - span.x;
  ${each((_, n) => `begin${n}(eye + span.x * ray, ray);`)}
  while (light > STOP) { // the nearest hit of any part comes next
    float depth = NEVER;
    ${each((_, n) => `depth = min(depth, walk${n}.depth);`)}
    if (depth >= last) break;
    vec4 hit;
    ${each((_, n) => `if (depth == walk${n}.depth) { hit = shade${n}(); advance(walk${n}); onward${n}(); }`, " else ")}
    else break;
    float absorbed = light * (1. - exp(-hit.a));
    colour += absorbed * hit.rgb;
    light -= absorbed;
  }
  pixel = vec4(colour + light * ${glsl("vec3", background)}, 1.);
}`;
}
