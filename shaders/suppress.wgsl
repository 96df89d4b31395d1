{# Step s settles which boxes of block s survive, and drops the later boxes that they overlap. A
   workgroup has one block. Each settles block s for itself, which saves a dispatch between the two. #}
{% if starts %}
fn body(group: u32, thread: u32) {
  if (group * {{ block }}u + thread < {{ n }}) { store_alive(group * {{ block }}u + thread, 1); }
  if (thread == 0u) { store_step(group, 0); }
}
{% else %}
{% set words = block // 32 %}
var<workgroup> candidates: array<vec4f, {{ block }}>;
// Not bool: through wgpu, NVIDIA's Vulkan driver misreads a workgroup's array of those.
var<workgroup> survives: array<u32, {{ block }}>;
// For each candidate, a bit for every better one that overlaps it.
var<workgroup> rivals: array<array<u32, {{ block }}>, {{ words }}>;

fn area(box: vec4f) -> f32 { return (box.z - box.x) * (box.w - box.y); }

fn overlaps(a: vec4f, b: vec4f) -> bool {
  let sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), vec2f());
  let both = sides.x * sides.y;
  if (is_zero(both) && {{ threshold }} >= 0.0) { return false; }
  // The quotient must be exact: boxes on a grid often meet the threshold exactly.
  let ratio = divide(both, area(a) + area(b) - both);
  return !is_nan(ratio) && ratio > {{ threshold }};
}

fn body(group: u32, thread: u32) {
  // Every dispatch has the same parameters, so each workgroup counts the steps for itself.
  let step = u32(load_counter(group));
  let index = step * {{ block }}u + thread;
  let contends = group >= step && index < {{ n }} && load_was_alive(index) != 0;
  survives[thread] = u32(contends);
  if (contends) { candidates[thread] = load_boxes(index, 0u); }
  workgroupBarrier();

  for (var word = 0u; contends && word <= thread / 32u; word++) {
    var bits = 0u;
    for (var other = word * 32u; other < min(word * 32u + 32u, thread); other++) {
      if (survives[other] != 0u && overlaps(candidates[other], candidates[thread])) { bits |= 1u << (other % 32u); }
    }
    rivals[word][thread] = bits;
  }
  workgroupBarrier();

  storageBarrier();  // every thread has read the counter
  if (thread == 0u) {
    store_step(group, i32(step) + 1);
    var kept = array<u32, {{ words }}>();
    for (var i = 0u; i < {{ block }}u; i++) {
      if (survives[i] == 0u) { continue; }
      var beaten = 0u;
      for (var word = 0u; word <= i / 32u; word++) { beaten |= rivals[word][i] & kept[word]; }
      survives[i] = u32(beaten == 0u);
      kept[i / 32u] |= u32(beaten == 0u) << (i % 32u);
    }
  }
  workgroupBarrier();

  let own = group * {{ block }}u + thread;
  if (own >= {{ n }} || group < step) { return; }
  if (group == step) {
    store_kept(own, i32(survives[thread]));
  } else if (load_was_alive(own) != 0) {
    let box = load_boxes(own, 0u);
    for (var other = 0u; other < {{ block }}u; other++) {
      if (survives[other] != 0u && overlaps(candidates[other], box)) { store_alive(own, 0); break; }
    }
  }
}
{% endif %}
