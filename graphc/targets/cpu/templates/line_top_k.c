// The first `count` elements in order. Once that many are held, an element must beat the last of them, the bar.
// A few are kept in order by insertion. More are sorted and cut down whenever they fill their room, so the work is
// at most length * log(count).
const Int count = $count, room = $room, start = outer * count * inner + column, inserts = count <= MOST_INSERTED;
const $type *x = (const $type *)call->arguments[0] + outer * length * inner + column;
Ranked *kept = (Ranked *)$scratch, *spare = kept + room;
Int held = 0, has_bar = 0;
$type bar = 0;
ROLLED for (Int i = 0; i < length; i++) {
  if (has_bar) ROLLED while (i < length - 1 && x[i * inner] $loses_to bar) i++;
  const Ranked item = {$flip$key(x[i * inner]), i};
  if (inserts) {
    if (has_bar && item.key >= kept[count - 1].key) continue;
    Int j = has_bar ? count - 1 : held++;
    ROLLED for (; j && item.key < kept[j - 1].key; j--) kept[j] = kept[j - 1];
    kept[j] = item;
    if (held < count) continue;
  } else {
    kept[held++] = item;
    if (held < room && i < length - 1) continue;
    sort_ranked(&kept, &spare, held);
    held = count;
  }
  has_bar = 1, bar = x[kept[count - 1].place * inner];
}
ROLLED for (Int i = 0; i < count; i++) {
  (($type *)call->arguments[1])[start + i * inner] = x[kept[i].place * inner];
  if (call->arguments[2]) ((Int *)call->arguments[2])[start + i * inner] = kept[i].place;  // else nothing reads them
}
