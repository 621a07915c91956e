// Unpacks the scene, follows the pointer, and draws: small while the camera moves, then sharp in bands.

const FRAME_MS = 25, SETTLE_MS = 120, FEWEST_PIXELS = 4096, STEEPEST = 1.55;
const canvas = document.querySelector("canvas"), caption = document.querySelector("p");
const say = (text) => { caption.lastChild.textContent = text; caption.hidden = false; };

const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
const cross = (a, b) => [1, 2, 0].map((i) => a[i] * b[(i + 1) % 3] - a[(i + 1) % 3] * b[i]);
const combine = (...terms) => [0, 1, 2].map((i) => terms.reduce((sum, [k, v]) => sum + k * v[i], 0));
const unit = (a) => combine([1 / Math.hypot(...a), a]);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

class Orbit {
  constructor({ eye, target, up, focal, size }) {
    const offset = combine([1, eye], [-1, target]);
    Object.assign(this, { target, focal, size, up: unit(up), azimuth: 0, radius: Math.hypot(...offset) });
    this.east = unit(cross(this.up, offset));
    this.elevation = Math.asin(dot(unit(offset), this.up));
    this.limits = [this.radius / 100, this.radius * 20];
  }

  get axes() { // right, up, backward
    const { azimuth, elevation, east, up } = this;
    const right = combine([Math.cos(azimuth), east], [Math.sin(azimuth), cross(up, east)]);
    const backward = combine([Math.cos(elevation), cross(right, up)], [Math.sin(elevation), up]);
    return [right, cross(backward, right), backward];
  }

  get eye() { return combine([1, this.target], [this.radius, this.axes[2]]); }

  // In pixels of the window, which shows at least what the run's cameras do.
  get lens() {
    const zoom = Math.min(canvas.clientWidth / this.size[0], canvas.clientHeight / this.size[1]);
    return this.focal.map((length) => length * zoom);
  }

  rays(width, height) { // the matrix from (x, y, 1) in an image of the window to a direction
    const [right, up, backward] = this.axes, [fx, fy] = this.lens;
    const across = canvas.clientWidth / fx, high = canvas.clientHeight / fy;
    const corner = combine([-across / 2, right], [-high / 2, up], [-1, backward]);
    return [...combine([across / width, right]), ...combine([high / height, up]), ...corner];
  }

  turn(x, y) {
    const rate = Math.PI / Math.min(canvas.clientWidth, canvas.clientHeight);
    this.azimuth -= rate * x;
    this.elevation = clamp(this.elevation + rate * y, -STEEPEST, STEEPEST);
  }

  pan(x, y) {
    const [right, up] = this.axes, rate = this.radius / this.lens[0];
    this.target = combine([1, this.target], [-rate * x, right], [rate * y, up]);
  }

  zoom(factor) { this.radius = clamp(this.radius * factor, ...this.limits); }
}

function follow(orbit, moved) {
  const pointers = new Map(), gap = (a, b) => Math.hypot(a.x - b.x, a.y - b.y) + 1;
  const changed = (event) => { event.preventDefault(); caption.hidden = true; moved(); };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    pointers.set(event.pointerId, event);
    const x = event.x - before.x, y = event.y - before.y, other = [...pointers.values()].find((p) => p != event);
    if (other) {
      orbit.zoom(gap(before, other) / gap(event, other));
      orbit.pan(x / 2, y / 2);
    } else if (event.buttons > 1 || event.shiftKey) orbit.pan(x, y);
    else orbit.turn(x, y);
    changed(event);
  };
  canvas.onwheel = (event) => {
    orbit.zoom(Math.exp(event.deltaY / (event.deltaMode ? 30 : 800)));
    changed(event);
  };
  canvas.onkeydown = (event) => {
    const turn = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] }[event.key];
    const zoom = { "+": 0.9, "-": 1 / 0.9 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(turn || zoom)) return;
    if (turn) orbit.turn(...turn);
    else orbit.zoom(zoom);
    changed(event);
  };
  window.onresize = moved;
}

async function inflate(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// All parts' cells and features, end to end, in whole rows of texels. Sets where each part's cells start.
async function unpack(parts) {
  const bytes = await Promise.all(parts.map((part) => Promise.all([part.cells, part.features].map(inflate))));
  const padded = (which, row) => row * Math.ceil(bytes.reduce((sum, x) => sum + x[which].length, 0) / row);
  const cells = new Uint32Array(padded(0, ROW)), features = new Int8Array(padded(1, 4 * ROW));
  let cell = 0, vertex = 0;
  bytes.forEach(([flags, planes], n) => {
    const count = planes.length / 32;
    for (let i = 0; i < count; i++) {
      for (let k = 0; k < 32; k++) features[32 * (vertex + i) + k] = planes[k * count + i];
    }
    parts[n].start = cell;
    for (const flag of flags) cells[cell++] = flag & 128 ? (vertex++ << 7) | (flag & 127) : flag;
  });
  return { cells, features };
}

function compile(gl, scene) {
  const program = gl.createProgram();
  const triangle = "#version 300 es\nvoid main() { gl_Position = vec4(4 * ivec2(gl_VertexID & 1, gl_VertexID >> 1) - 1, 0, 1); }";
  const shaders = [[gl.VERTEX_SHADER, triangle], [gl.FRAGMENT_SHADER, fragmentSource(scene)]].map(([type, source]) => {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
    return shader;
  });
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    throw Error(gl.getShaderInfoLog(shaders[1]) || gl.getProgramInfoLog(program));
  }
  gl.useProgram(program);
  return (name) => gl.getUniformLocation(program, name);
}

function upload(gl, slot, storage, format, type, height, values) {
  gl.activeTexture(gl.TEXTURE0 + slot);
  gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
  gl.texImage2D(gl.TEXTURE_2D, 0, storage, ROW, height, 0, format, type, values);
  for (const filter of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(gl.TEXTURE_2D, filter, gl.NEAREST);
  if (gl.getError()) throw Error("it is too large for this device");
}

// Returns the function to call when the view has changed.
function painter(gl, uniform, orbit) {
  const draft = gl.createFramebuffer(), storage = gl.createRenderbuffer();
  let budget = FEWEST_PIXELS; // that can be drawn in a frame's time
  let movedAt = 0, stale = true, row = 0, running = false;

  function draw(width, height, bottom, rows) {
    const start = performance.now();
    gl.uniform3fv(uniform("eye"), orbit.eye);
    gl.uniformMatrix3fv(uniform("rays"), false, orbit.rays(width, height));
    gl.viewport(0, bottom, width, rows);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
    gl.readPixels(0, bottom, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4)); // waits for the GPU
    return performance.now() - start;
  }

  function drawDraft() {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((x) => Math.ceil(x * devicePixelRatio));
    if (canvas.width != width || canvas.height != height) Object.assign(canvas, { width, height });
    const scale = Math.min(1, Math.sqrt(budget / (width * height)));
    const [w, h] = [width, height].map((side) => Math.ceil(side * scale));
    gl.bindFramebuffer(gl.FRAMEBUFFER, draft);
    gl.bindRenderbuffer(gl.RENDERBUFFER, storage);
    gl.renderbufferStorage(gl.RENDERBUFFER, gl.RGBA8, w, h);
    gl.framebufferRenderbuffer(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.RENDERBUFFER, storage);
    budget = Math.max(FEWEST_PIXELS, w * h * clamp(FRAME_MS / draw(w, h, 0, h), 0.25, 2));
    gl.bindFramebuffer(gl.DRAW_FRAMEBUFFER, null);
    gl.blitFramebuffer(0, 0, w, h, 0, 0, width, height, gl.COLOR_BUFFER_BIT, gl.LINEAR);
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    row = scale < 1 ? 0 : height;
  }

  function frame() {
    if (stale) drawDraft();
    else if (performance.now() > movedAt + SETTLE_MS) {
      const rows = Math.min(Math.ceil((2 * budget) / canvas.width), canvas.height - row);
      draw(canvas.width, canvas.height, row, rows);
      row += rows;
    }
    stale = false;
    canvas.ariaBusy = running = row < canvas.height;
    if (running) requestAnimationFrame(frame);
  }

  return () => {
    movedAt = performance.now();
    if (!running) requestAnimationFrame(frame);
    canvas.ariaBusy = stale = running = true;
  };
}

async function main() {
  const scene = JSON.parse(document.getElementById("scene").textContent);
  const gl = canvas.getContext("webgl2", { antialias: false, depth: false, preserveDrawingBuffer: true });
  if (!gl) throw Error("this browser has no WebGL2");
  canvas.addEventListener("webglcontextlost", () => say("The browser stopped drawing. Reload the page."));
  const { cells, features } = await unpack(scene.parts), uniform = compile(gl, scene);
  upload(gl, 0, gl.R32UI, gl.RED_INTEGER, gl.UNSIGNED_INT, cells.length / ROW, cells);
  upload(gl, 1, gl.RGBA8_SNORM, gl.RGBA, gl.BYTE, features.length / 4 / ROW, features);
  gl.uniform1i(uniform("features"), 1);
  const orbit = new Orbit(scene), moved = painter(gl, uniform, orbit);
  follow(orbit, moved);
  moved();
  say("Drag to orbit. Scroll or pinch to zoom. Right-drag or use two fingers to pan.");
}

main().catch((error) => {
  say(`cannot be shown: ${error.message}`);
  canvas.ariaBusy = false;
});
