fn body(group: u32, thread: u32) {
  let i = group * 256u + thread;
  if (i < {{ threads }}) {
    store_y(i * {{ width }}u, load_x(i * {{ width }}u));
  }
}
